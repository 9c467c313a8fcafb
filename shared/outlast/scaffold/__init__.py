"""Write a new project. The templates' suffix hides them from git, the packager and the linters."""

import json
import os
import re
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from outlast.local.errors import LocalError

_TEMPLATES = Path(__file__).with_name("templates")


def write_project(folder: Path) -> list[Path]:
    values = {"stack": stack_name(folder.resolve().name), "outlast": requirement(metadata.distribution("outlast"))}
    files = {}
    for template in sorted(_TEMPLATES.rglob("*.tmpl")):
        name = str(template.relative_to(_TEMPLATES).with_suffix("")).replace("dot-", ".")
        files[folder / name] = re.sub(r"{{(\w+)}}", lambda match: values[match[1]], template.read_text())
    taken = [path for path in files if os.path.lexists(path)]
    taken += {path.parent for path in files if os.path.lexists(path.parent) and not path.parent.is_dir()}
    if taken:
        raise LocalError(f"Nothing was written, as that would overwrite {', '.join(map(str, taken))}.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    except OSError as error:
        raise LocalError(f"Cannot write {error.filename}: {error.strerror}.") from None
    return list(files)


def stack_name(folder: str) -> str:
    """CloudFormation takes ASCII letters, digits and hyphens, with a letter first."""
    words = re.findall(r"[A-Za-z0-9]+", folder)
    if not words or words[0][0].isdigit():
        words.insert(0, "Outlast")
    return "-".join(words)[:128]


def requirement(installed: metadata.Distribution) -> str:
    """Outlast as it was installed (PEP 610), less any credentials."""
    name = "outlast[bedrock,local,cdk]"
    if not (recorded := installed.read_text("direct_url.json")):
        return f"{name}=={installed.version}"  # from the user's own index
    origin = json.loads(recorded)
    parts = urlsplit(origin["url"])
    user = f"{parts.username}@" if parts.scheme == "ssh" and parts.username else ""  # over HTTP it may be a token
    url = f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{name} @ {url}"
