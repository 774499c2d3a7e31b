"""Writes the GPT-2 tokens of a text as an IDX file, for finetune_gpt2.c.

Usage: python tokenize_text.py TOKENIZER TEXT.txt TOKENS.idx

TOKENIZER is a tokenizer.json, a model's folder or its name on Hugging Face.
"""

import struct
import sys
from pathlib import Path

from tinsmith import llm

if len(sys.argv) != 4:
    sys.exit(__doc__)
tokens = llm.load_tokenizer(sys.argv[1]).encode(Path(sys.argv[2]).read_text("utf-8-sig"))
Path(sys.argv[3]).write_bytes(b"\0\0\x0c\x01" + struct.pack(f">I{len(tokens)}i", len(tokens), *tokens))
print(f"{len(tokens)} tokens")
