"""Draft a ``study.toml`` for files that have none."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from ...errors import InputError
from ...formatting import format_names
from ..config.files import SOURCE_SUFFIXES, iter_files
from ..config.reading import read_files
from ..config.rules import UNDECIDED
from ..config.schema import validate_config
from .columns import LABEL, PARTICIPANT, filter_columns, find_clock_candidates, slugify
from .paths import MAX_CLASSES
from .source import CLASS_FACT, SourceDraft, format_choice, format_comment, format_setting
from .survey import FileGroup, group_files

INTRODUCTION = (
    "# A draft, inferred from names and first rows. Check every line, save it as study.toml and",
    "# run attn-env check on it. docs/reference/study-toml.md explains the settings.",
)
# The source settings that are offered as comments when a loading error has the key's text.
REMEDIES = {"%M:%S": 'time_format = "%M:%S%.f"', "_clock_reset": "split_at_clock_reset = true"}
# Beside tables with a clock, a shorter table without one holds events or device information.
MIN_SAMPLE_ROWS = 10


def draft_config(path: Path, include_root: bool = True) -> str:
    """Return the text of a config for the data files in the directory ``path``, or for one file.

    The draft is loaded once. It either loads, or starts with the error that an edit must resolve.

    :param path: the directory or file
    :param include_root: whether to set ``root``, as a config outside the directory needs
    """
    path = path.absolute()
    root, names = path.parent, [path.name]
    if path.is_dir():
        root, names = path, [n for n in iter_files(path) if n.lower().endswith(SOURCE_SUFFIXES)]
    if not names:
        raise InputError(
            f"{path} holds no file that ends in {format_names(SOURCE_SUFFIXES, 20)}. "
            "A .ts file is checked by its own path."
        )
    lines = list(INTRODUCTION)
    if include_root:
        advice = "Delete this line if you save the draft in that directory."
        lines.append(format_setting("root", str(root).replace("$", "$$"), advice))
    text = "\n".join([*lines, *_format_study(root, names)])
    try:
        read_files(validate_config(tomllib.loads(text), "This draft"), root, False, "This draft")
    except InputError as error:
        for remedy in (line for keyword, line in REMEDIES.items() if keyword in str(error)):
            text = text.replace("\n[[source]]\n", f"\n[[source]]\n# {remedy}\n")
        cause = str(error).replace(f"{root}/", "")
        return f"{format_comment(f'EDIT NEEDED. {cause}')}\n{text}"
    return text


def _format_study(root: Path, names: list[str]) -> Iterator[str]:
    groups, errors = group_files(root, names)
    sheets = [group for group in groups if len(groups) > 1 and _may_be_sheet(group)]
    groups = [group for group in groups if group not in sheets]
    all_sources = [SourceDraft(group) for group in groups if group.preset or group.numbers]
    if not all_sources:
        raise InputError(next(iter(errors.values()), f"{root} has no table with numbers."))
    # Beside a tracker's export of samples are tables of events that few studies need.
    sources = [source for source in all_sources if source.group.preset]
    sources = sources or list(filter(_has_samples, all_sources)) or all_sources
    joins = [_format_sheet(sheet, sources) for sheet in sheets]
    labelled_facts = [fact for _, fact in joins if fact]
    has_label = bool(labelled_facts) or any("label" in source.facts for source in sources)
    for source in all_sources:
        source.assign_path_facts(has_label)

    yield from _format_study_settings(sources, labelled_facts)
    modalities: set[str] = set()
    empty_files = [name for name, error in errors.items() if error.endswith(" is empty.")]
    for source in sources:
        yield from source.format_lines(modalities, empty_files)
    yield from (line for lines, _ in joins for line in lines)
    for source in (source for source in all_sources if source not in sources):
        yield from ("", "# Not used, unless you uncomment the lines below.")
        yield from map(format_comment, filter(None, source.format_lines(modalities, empty_files)))
    for group in (group for group in groups if not group.preset and not group.numbers):
        yield format_comment(f"Not read: no numbers in {format_names(group.names)}")
    yield from (format_comment(f"Not read: {error}") for error in errors.values())


def _has_samples(source: SourceDraft) -> bool:
    group = source.group
    if source.has_rate or (source.clocks[1] and len(group.numbers) > 1):
        return True
    is_only_clock = len(group.numbers) == 1 and bool(source.clocks[0])
    return not is_only_clock and max(map(len, group.texts.values())) >= MIN_SAMPLE_ROWS


def _find_key_columns(group: FileGroup) -> list[str]:
    """Return the columns in which every cell is distinct."""
    texts = group.texts.items()
    return [c for c, cells in texts if len(group.get_distinct_values(c)) == cells.count() > 1]


def _may_be_sheet(group: FileGroup) -> bool:
    if len(group.names) > 1 or group.preset or group.inferred_settings or group.list_columns:
        return False
    return not find_clock_candidates(group)[1] and bool(_find_key_columns(group))


def _format_sheet(sheet: FileGroup, sources: list[SourceDraft]) -> tuple[list[str], str | None]:
    """Return the lines of a ``[[sheet]]``, and the fact that it labels, if any."""
    for key in _find_key_columns(sheet):
        name = slugify(key).removesuffix("_id")
        if re.fullmatch(f"{PARTICIPANT}|id|code", slugify(key)):
            name = "participant"
        facts = [source.find_fact(sheet.get_distinct_values(key), name) for source in sources]
        counts = {c: len(sheet.get_distinct_values(c)) for c in sheet.texts if c != key}
        labels = filter_columns(counts, LABEL)
        categorical = [column for column, count in counts.items() if 1 < count <= MAX_CLASSES]
        if facts[0] and (candidates := list(dict.fromkeys(labels + categorical))):
            lines = ["", "[[sheet]]", format_setting("file", sheet.names[0])]
            lines.append(format_setting("key", {facts[0]: key}))
            lines.append("facts." + format_choice("label", candidates, len(labels) == 1))
            return lines, facts[0]
    advice = f"Not used: {sheet.names[0]}. A [[sheet]] can take labels from it."
    return ["", format_comment(advice)], None


def _format_study_settings(sources: list[SourceDraft], labelled_facts: list[str]) -> Iterator[str]:
    facts = set.union(*(source.facts for source in sources))
    if len(sources) > 1 and set.intersection(*(source.facts for source in sources)) <= {"label"}:
        shapes = [source.group.name_shapes for source in sources]
        if sum(map(len, shapes)) == len(set.union(*shapes)):
            yield format_setting("name_by", "directory", "A directory's files are one recording.")
        else:
            yield "# Similarly named files have different columns. If they are separate recordings,"
            yield "# use one [[source]] that lists each column's alternative names."
            yield format_setting("name_by", UNDECIDED, 'Or write "directory" to join them.')
    if labelled_facts and "participant" in sources[0].facts - set(labelled_facts):
        yield format_setting("hold_out_by", labelled_facts[0], "The labels belong to these.")
    if any(CLASS_FACT in source.path_facts for source in sources) and not labelled_facts:
        yield "parse." + format_setting(CLASS_FACT, "{label}")
    elif not labelled_facts and "label" not in facts:
        yield '# No label was found. Take it from a part of files, as in parse.name = "{label}",'
        yield "# from a column in facts, or from a [[sheet]]."
    if "participant" in facts:
        return
    if candidates := sources[0].participant_candidates:
        yield f'# Replace "{UNDECIDED}" by the part of files that is the participant, or delete the'
        yield "# setting if no two recordings are of one person. Candidates:"
        yield from (format_comment(f"  {f.fact}: {format_names(f.values)}") for f in candidates)
        yield "parse." + format_setting(UNDECIDED, "{participant}")
    else:
        yield "# No participant was found. Name a part of files {participant}, or a column in"
        yield "# facts, or set hold_out_by to what a test must not share with training."
