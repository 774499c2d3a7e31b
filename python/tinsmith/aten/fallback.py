"""Ops that Tinsmith does not cover can run in PyTorch: under torch.compile always, and on the device if asked for."""

from __future__ import annotations

import collections

from ..context import Switch

CPU_FALLBACK = Switch("TINSMITH_CPU_FALLBACK", 0)
# How often each op has fallen back, by name.
fallback_counts: collections.Counter[str] = collections.Counter()
