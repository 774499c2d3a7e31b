"""Running an op that Tinsmith does not cover in PyTorch on the CPU. It is off unless asked for, and counted."""

from __future__ import annotations

import collections

from ..context import Switch

CPU_FALLBACK = Switch("TINSMITH_CPU_FALLBACK", 0)
# How often each op has fallen back, by name.
fallback_counts: collections.Counter[str] = collections.Counter()
