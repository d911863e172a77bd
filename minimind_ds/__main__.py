"""`python -m minimind_ds`, and `deepspeed --module minimind_ds`."""

from minimind_ds.commands.main import main

if __name__ == "__main__":
    main()
