"""`python -m redeal` is the `redeal` command."""

from redeal.cli import main

if __name__ == "__main__":
    main()
