"""What MkDocs adds to the pages in this folder: the files beside it, and the commands' help.

The pages link to each other as they lie in the checkout. On the site, the README, the changelog and
the examples lie among them.
"""

import re
from pathlib import Path

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from propagate_cli.main import cli

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    examples = [path for path in ROOT.glob("examples/**/*.*") if path.suffix != ".pyc"]
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "LICENSE", *examples]:
        name = "index.md" if path.name == "README.md" else path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.src_uri == "commands.md":
        markdown += "".join(map(_help_of, cli.commands))
    markdown = markdown.replace("](docs/", "](")
    return re.sub(r"\.\./(?=(examples/[\w/.]+|CHANGELOG\.md)[)#])", "", markdown)


def _help_of(name: str) -> str:
    command = cli.commands[name]
    context = click.Context(command, info_name=f"propagate {name}", terminal_width=96)
    return f"\n## {name}\n\n```text\n{command.get_help(context)}\n```\n"
