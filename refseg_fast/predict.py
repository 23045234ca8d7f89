"""python -m refseg_fast.predict"""

from refseg_fast import cli
from refseg_fast.commands.predict import main

if __name__ == "__main__":
    cli.run(main, memory_remedy="scale the image down, or use --device cpu")
