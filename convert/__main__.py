import sys

from jaxspec.cli import main

sys.exit(main(["convert", *sys.argv[1:]]))
