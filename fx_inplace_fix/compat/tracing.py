"""Private torch names that the two kinds of trace need."""

from __future__ import annotations

import torch

any_autocast = torch._C._is_any_autocast_enabled
