"""`python -m memfit`, which is also how torchrun can start it."""

from memfit.cli.main import main

if __name__ == "__main__":
    main()
