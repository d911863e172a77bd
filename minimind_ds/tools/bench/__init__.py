"""`minimind-ds bench`: contenders take turns in fresh processes, on one model and the same documents."""
