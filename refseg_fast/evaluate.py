"""python -m refseg_fast.evaluate"""

from refseg_fast import cli
from refseg_fast.commands.evaluate import main

if __name__ == "__main__":
    cli.run(main, memory_remedy="lower --batch_size")
