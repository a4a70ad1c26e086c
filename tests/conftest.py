import os

import pytest
import torch

torch.set_num_threads(1)
# Reports wrap at this width, which a parallel run passes on to its workers.
os.environ.pop("COLUMNS", None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
