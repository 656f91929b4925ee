"""Put into some pages what they now print and draw: python -m tests.docs.refresh PAGE..."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.docs.pages import run_page
from tests.storage.servers import S3Server


def refresh(page):
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for step in reversed(run_page(page, {})):
            if step.shown is not None:
                text = text[: step.place[0]] + step.printed + text[step.place[1] :]
        for figure in re.findall(r"!\[.*\]\((.*\.png)\)", text):
            shutil.copy(Path(figure).name, page.parent / figure)
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    with S3Server().running() as server:
        server.new_bucket("my-bucket")
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.environment, AWS_EC2_METADATA_DISABLED="true")
        for name in sys.argv[1:]:
            refresh(Path(name).resolve())
