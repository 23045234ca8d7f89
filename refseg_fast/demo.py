"""python -m refseg_fast.demo"""

from refseg_fast import cli
from refseg_fast.commands.demo import main

if __name__ == "__main__":
    cli.run(main, memory_remedy="use a smaller photo, or --device cpu")
