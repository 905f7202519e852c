"""The public surface as tables, for docs/python.md."""

from collections.abc import Iterable, Sequence

from tools.reference.surface import Surface


def listing(surface: Surface) -> str:
    def members(path: str) -> list[str]:
        return [name.rpartition(" ")[2] for name in surface if name.rpartition(" ")[0] == path]

    def named(path: str) -> list[tuple[str, str]]:
        return [(f"`{name}`", quoted(members(f"{path} {name}"))) for name in members(path)]

    routes = [(f"`{method} {row[0][1:]}", row[1]) for method in ("GET", "POST") for row in named(f"http {method}")]
    return "\n".join(
        [
            table(["Python name", "Parameters or attributes"], named("python")),
            table(["Environment, in `repairgym.jobs.gym`", "Arguments"], named("environment")),
            table(["Route", "Fields of the request"], routes),
        ]
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    return "".join([line(headings), "|---" * len(headings) + "|\n", *map(line, rows)])


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)
