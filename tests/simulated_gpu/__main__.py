"""python -m tests.simulated_gpu CAPABILITY ARGUMENTS..."""

import os
import sys

from tests.simulated_gpu.environment import variables

capability, *arguments = sys.argv[1:]
os.execve(sys.executable, [sys.executable, *arguments], variables(int(capability)))
