"""Lets `python -m pfnas_client` run the `latlab` command."""

from pfnas_client.cli import main

if __name__ == "__main__":
    main()
