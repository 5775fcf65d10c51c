from gshard_moe.cli import main

if __name__ == "__main__":
    main()
