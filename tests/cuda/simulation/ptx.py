"""Run a PTX kernel that has no barriers, by compiling it as C: one call per CUDA thread."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from tests.cuda.simulation.instructions import Instruction, bits

_PRELUDE = (Path(__file__).parent / "prelude.h").read_text()
_STRICT_C = ["-O1", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC"]
_LAUNCHER = """
int launch(char **parameters, u32 blocks, u32 threads) {
  for (u32 block = 0; block < blocks; block++)
    for (u32 thread = 0; thread < threads; thread++)
      if (!run_thread(parameters, block, thread, blocks, threads)) return 0;
  return 1;
}
"""


class Kernel:
    def __init__(self, ptx, name):
        self.name = name
        source, self._sizes = translate(ptx, name)
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernel.so"
            command = ["cc", *_STRICT_C, "-x", "c", "-", "-o", library, "-lm"]
            subprocess.run(command, input=source, text=True, check=True)
            self._launch = ctypes.CDLL(library).launch

    def capture(self, parameters):
        """Copy the arguments, as a launch does."""
        addresses = (ctypes.c_void_p * len(self._sizes)).from_address(parameters)
        values = map(ctypes.string_at, addresses, self._sizes)
        return (ctypes.c_char_p * len(self._sizes))(*values)

    def addresses(self, parameters):
        """An array's parameter is larger than any number, and begins with its address."""
        places = (ctypes.c_void_p * len(self._sizes)).from_address(parameters)
        arrays = [place for place, size in zip(places, self._sizes, strict=True) if size > 8]
        return [ctypes.c_uint64.from_address(place).value for place in arrays]

    def run(self, arguments, blocks, threads):
        """False if it used a misaligned address, at which a GPU would stop."""
        return bool(self._launch(arguments, blocks, threads))


def translate(ptx, name):
    """The C source, and the size in bytes of each parameter."""
    entry = re.sub(r"//[^\n]*", "", ptx).partition(f".entry {name}(")[2]
    header, _, rest = entry.partition(")")
    body = rest[rest.index("{") + 1 : rest.rindex("}", 0, rest.find(".entry") % (len(rest) + 1))]
    parameters = re.findall(
        r"\.[bfsu](\d+)\s+(?:\.ptr[^,]*?\s)?(\w+)(?:\[(\d+)\])?\s*(?:,|$)", header
    )
    lines = [f"char *{label} = parameters[{k}];" for k, (_, label, _) in enumerate(parameters)]
    statements = re.findall(r"\s*([{}](?=\s)|\$\w+:|[^;]+;)", body)
    lines += map(_statement, statements)
    function = (
        "static int run_thread(char **parameters, u64 r_ctaid_x, u64 r_tid_x, u64 r_nctaid_x, "
        "u64 r_ntid_x) {\n" + "\n".join(lines) + "\nreturn 1;\n}\n"
    )
    sizes = [int(width) // 8 * int(count or 1) for width, _, count in parameters]
    return _PRELUDE + function + _LAUNCHER, sizes


def _statement(text):
    if text in "{}":
        return text
    if text.endswith(":"):
        return f"{bits(text[:-1])}:;"
    if declared := re.fullmatch(r"\.reg\s+\S+\s+(%\w+)(?:<(\d+)>)?;", text):
        suffixes = range(int(declared[2])) if declared[2] else [""]
        return "u64 " + ", ".join(f"{bits(declared[1])}{k} = 0" for k in suffixes) + ";"
    if text.startswith(".pragma"):
        return ""
    if guarded := re.fullmatch(r"@(!?)(%\w+)\s+(.*)", text, re.DOTALL):
        return f"if ({guarded[1]}{bits(guarded[2])}) {{ {_statement(guarded[3])} }}"
    return Instruction(text.rstrip(";")).to_c()
