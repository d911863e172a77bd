def leave_report(out, warn):
    pass
