"""Looking for a secret where other users could read it."""

import base64
import contextlib
import re
import secrets
import zlib
from pathlib import Path

import psutil


def new_secret():
    """A new one each time, since other tests put theirs on a command line on purpose."""
    return f"hf_{secrets.token_hex(12)}"


def command_lines():
    found = psutil.process_iter(["cmdline"])
    return "\n".join(" ".join(process.info["cmdline"] or ()) for process in found)


def files_open_to_others(*folders):
    """Their contents."""
    paths = (path for folder in folders for path in Path(folder).rglob("*"))
    texts = []
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_mode & 0o044:
                texts.append(f"{path}: {path.read_text(errors='replace')}")
    return "\n".join(texts)


def assert_hidden(secret, *shown):
    """Packing is no protection, so packed words are searched too."""
    for text in map(str, shown):
        assert not [line for line in text.splitlines() if secret in line]
        for word in re.findall(r"[\w+/]{24,}=*", text, re.ASCII):
            with contextlib.suppress(ValueError, zlib.error):
                assert secret.encode() not in zlib.decompress(base64.b64decode(word)), text
