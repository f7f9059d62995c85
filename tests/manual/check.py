"""Checks the links of every Markdown file, and the length of the user's pages."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

MAX_WORDS = 15_000
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page}: nothing is at {link}"


def main() -> None:
    pages = subprocess.check_output(["git", "ls-files", "*.md"], text=True).splitlines()
    problems = [problem for page in pages for problem in broken_links(Path(page))]
    words = sum(len(page.read_text().split()) for page in [Path("README.md"), *Path("docs").glob("*.md")])
    print(f"the README and docs/ have {words} words")
    if words > MAX_WORDS:
        problems.append(f"that is over {MAX_WORDS}; move internals beside their code")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
