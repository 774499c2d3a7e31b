"""Writes the GPT-2 tokens of a text as an IDX file, for finetune_gpt2.c.

Usage: python tokenize_text.py TOKENIZER.json TEXT.txt TOKENS.idx
"""

import struct
import sys
from pathlib import Path

from tokenizers import Tokenizer

if len(sys.argv) != 4:
    sys.exit(__doc__)
tokens = Tokenizer.from_file(sys.argv[1]).encode(Path(sys.argv[2]).read_text("utf-8-sig")).ids
Path(sys.argv[3]).write_bytes(b"\0\0\x0c\x01" + struct.pack(f">I{len(tokens)}i", len(tokens), *tokens))
print(f"{len(tokens)} tokens")
