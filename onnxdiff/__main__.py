"""`python -m onnxdiff` is the `onnxdiff` command."""

from onnxdiff.cli import main

if __name__ == "__main__":
    main()
