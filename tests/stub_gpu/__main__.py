import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .build import environment

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="stub-gpu-") as folder:
        try:
            sys.exit(subprocess.run(sys.argv[1:], env=os.environ | environment(Path(folder))).returncode)
        except KeyboardInterrupt:
            sys.exit(130)
