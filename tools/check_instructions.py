"""Check that each x86-64 extension module in a directory keeps to the instructions of its level."""

import re
import subprocess
import sys
from pathlib import Path

LEVELS = ["baseline", "avx2", "avx512"]
# The first byte of an instruction tells AVX (a VEX prefix) from AVX-512 (an EVEX prefix).
PREFIXES = {"c4": "avx2", "c5": "avx2", "62": "avx512"}


def detect_simd_level(module: Path) -> str:
    command = ["objdump", "--disassemble", "--insn-width=15", module]
    listing = subprocess.check_output(command, text=True)
    first_bytes = set(re.findall(r"^ *[0-9a-f]+:\t([0-9a-f]{2}) ", listing, re.MULTILINE))
    return max((PREFIXES.get(byte, "baseline") for byte in first_bytes), key=LEVELS.index)


def parse_simd_level(module: Path) -> str:
    suffix = module.name.partition(".")[0].rpartition("_")[2]
    return suffix if suffix in LEVELS else "baseline"


def main(directory: Path) -> None:
    used = {module: detect_simd_level(module) for module in sorted(directory.rglob("*.so"))}
    errors = []
    for module, level in used.items():
        declared_level = parse_simd_level(module)
        # A kernel of scalar code has no use for AVX-512, but is still encoded as AVX.
        if level != declared_level and (level, declared_level) != ("avx2", "avx512"):
            errors.append(f"{module.name} has {level} instructions")
    errors += [f"no module has {level} instructions" for level in set(LEVELS) - set(used.values())]
    if errors:
        sys.exit("\n".join(errors))
    print(f"All {len(used)} modules keep to the instructions of their SIMD level.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
