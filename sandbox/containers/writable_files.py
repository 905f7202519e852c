"""Lists, reads and writes the files of a writable container, whose image may have few programs.

Docker's own list of changes will not do. It compares sizes and times, so it misses a file that was moved over another.
"""

import hashlib
import posixpath
import shlex
import stat
import tarfile
from collections.abc import Mapping, Sequence

from repairgym.sandbox.containers.command import HARNESS, Entry, FileStatus
from repairgym.tasks import EXECUTABLE, LINK, mode_of

Listing = dict[str, FileStatus]
LIST = r"find . -name .git -prune -o \( ! -type d -o -empty \) -printf '%P\0%y\0%m\0%s\0%T@ %C@ %i\0%l\0'"
"""It needs GNU's find."""
_PATHS_PER_COMMAND = 200
_KINDS = {"f": stat.S_IFREG, "l": stat.S_IFLNK, "d": stat.S_IFDIR}
_EMPTY_FOLDER = FileStatus(stat.S_IFDIR, 0, "", "")
_PRUNE = """prune() {
  while [ "$1" != "$top" ] && [ -n "$1" ] && [ ! -L "$1" ]; do
    for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do
      if [ "${each##*/}" != __pycache__ ] && { [ -e "$each" ] || [ -L "$each" ]; }; then return 0; fi
    done
    rm -rf -- "$1"; set -- "${1%/*}"
  done
}"""


def read_listing(output: str) -> Listing:
    """Reads what `LIST` printed."""
    fields = iter(output.split("\0")[:-1])
    return {
        path: _EMPTY_FOLDER if kind == "d" else FileStatus(_KINDS.get(kind, 0) | int(mode, 8), int(size), stamp, target)
        for path, kind, mode, size, stamp, target in zip(*[fields] * 6, strict=False)
        if path
    }


def list_archive(archive: tarfile.TarFile) -> Listing:
    """The same from Docker's archive of the folder, which is slower. A file's stamp is its hash."""
    found: Listing = {}
    for member in archive:
        path = member.name.partition("/")[2]
        if not path or ".git" in path.split("/"):
            continue
        found.pop(posixpath.dirname(path), None)
        if member.isdir():
            found[path] = _EMPTY_FOLDER
        elif member.issym():
            found[path] = FileStatus(LINK, 0, "", member.linkname)
        elif member.islnk():
            found[path] = found.get(member.linkname.partition("/")[2], FileStatus(0, 0, "", ""))
        elif member.isfile() and (file := archive.extractfile(member)):
            digest = hashlib.sha256(file.read()).hexdigest()
            found[path] = FileStatus(stat.S_IFREG | member.mode, member.size, digest, "")
        else:
            found[path] = FileStatus(0, 0, "", "")
    return found


def compared(before: Listing, now: Listing) -> list[Entry]:
    """The paths that may have changed, and each .gitignore."""
    entries = (Entry(path, before.get(path), now.get(path)) for path in before.keys() | now.keys())
    return [entry for entry in entries if entry.before != entry.now or entry.path.endswith(".gitignore")]


def opening(hidden: Sequence[str], touched: Sequence[str]) -> str:
    """A script that removes some paths, gives others one time, and prints the shell to use."""
    lines = [f"rm -rf -- {names}" for names in _in_batches(hidden)]
    lines += [f"touch -c -r {HARNESS}/now -- {names} || :" for names in _in_batches(touched)]
    return "\n".join([f": >{HARNESS}/now", *lines, f"rm -r {HARNESS}", "command -v bash || echo sh"])


def _in_batches(paths: Sequence[str]) -> list[str]:
    return [shlex.join(paths[at : at + _PATHS_PER_COMMAND]) for at in range(0, len(paths), _PATHS_PER_COMMAND)]


def staged(top: str, files: Mapping[str, str | None], blobs: Mapping[str, bytes]) -> tuple[str, dict[str, bytes]]:
    """A script that does as the guest's `lay_out` does, and the files' bytes, which it needs in the harness's folder.

    The container's own shell copies them into place, so that each keeps its owner and mode and gets a new time.
    """
    lines, links, contents = [f"top={shlex.quote(top)}", _PRUNE], [], {}

    def quoted(path: str) -> tuple[str, str]:
        whole = posixpath.join(top, path)
        return shlex.quote(whole), shlex.quote(posixpath.dirname(whole))

    for target, folder in (quoted(path) for path, text in files.items() if text is None):
        lines.append(f"if [ -e {target} ] || [ -L {target} ]; then rm -- {target}; prune {folder}; fi")
    for number, (path, text) in enumerate({**files, **blobs}.items()):
        if text is None:
            continue
        (target, folder), mode = quoted(path), EXECUTABLE if isinstance(text, bytes) else mode_of(text)
        room = f"[ ! -d {target} ] || prune {target}; [ -d {folder} ] || mkdir -p -- {folder}"
        if mode == LINK:
            links += [f"[ ! -L {target} ] || rm -- {target}; {room}; rm -f -- {target}"]
            links += [f"ln -s -- {shlex.quote(str(text))} {target}"]
            continue
        contents[str(number)] = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
        lines += [f"[ ! -L {target} ] || rm -- {target}; {room}", f"cat {HARNESS}/{number} >{target}"]
        if mode == EXECUTABLE:
            lines.append(f"[ -x {target} ] || chmod +x -- {target}")
        elif mode:
            lines.append(f"[ ! -x {target} ] || chmod a-x -- {target}")
        if isinstance(text, str) and "\0" in text:
            lines.append(f"touch -t 200001010000 -- {target} || :")
    return "\n".join([*lines, *links, f"rm -r {HARNESS}"]), contents
