from minimind_ds.commands.main import main

if __name__ == "__main__":
    main()
