"""`python -m attnkit`."""

from attnkit.tools.cli import app

if __name__ == "__main__":
    app(prog_name="attnkit")
