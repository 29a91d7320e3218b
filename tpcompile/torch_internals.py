"""Every private torch name that tpcompile uses, so that a torch upgrade is checked in one place."""

import torch

collectives = torch.ops._c10d_functional
