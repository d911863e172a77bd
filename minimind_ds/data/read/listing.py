"""From what the user named to the files to read: folders, patterns, zip archives, buckets and data sets on a hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath

from minimind_ds.buckets import client, copies
from minimind_ds.buckets.address import Address
from minimind_ds.config.units import show_bytes
from minimind_ds.data.read import hub_data, splits
from minimind_ds.data.read.sources import DATA_SUFFIXES, WORKBOOK_SUFFIXES, DataFile, data_suffix, open_archive
from minimind_ds.errors import InputError, name_some
from minimind_ds.paths import is_address, is_open_folder, walk

# Files that travel with a data set and are no part of it; then those that Hugging Face `datasets` saves beside Arrow.
COMPANIONS = re.compile(r"(readme|license|licence)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
ARROW_COMPANIONS = re.compile(r"state\.json|dataset_dict\.json|cache-.*\.arrow")
HUB_COMPANIONS = re.compile(r".*\.md|configuration\.json")
KEPT, REMOVED, CLEANED = "kept", "removed.jsonl", "clean.json"  # in a folder that `clean` wrote
UNKNOWN_ENDING = "have no known ending, and were passed over"
HIDDEN = "are hidden or belong to a run or a store, and were passed over"
OTHER_SPLIT = "are of another split, and were left out"
UNREACHABLE = "cannot be reached, and were passed over"
PATTERN = re.compile(r"[*?[]")
SHARD_NUMBERS = re.compile(r"-of-\d+-[\da-f]+|\d+")


@dataclass(frozen=True)
class Selection:
    """Which files of a data set are wanted."""

    purpose: splits.Purpose = "train"
    without: Sequence[str] = ()  # what --valid names
    revisions: Mapping[str, str] = field(default_factory=dict)  # that a run has recorded, by the data set


class Listing:
    """The files that some names stand for, each once, and the others by the reason."""

    def __init__(self, names: Sequence[str], selection: Selection) -> None:
        self._selection = selection
        self.passed_over: dict[str, list[str]] = {}  # by words that follow "N files"
        self.notes: list[str] = []  # on what was taken
        self.with_validation: list[str] = []  # those of `names` that have such a split
        found: dict[object, DataFile] = {}
        for name in names:
            self._name = name
            for file in self._files_of(name):
                if found.setdefault(file.identity, file) is not file:
                    self._pass_over(str(file), "were named twice, and are read once")
        self.files = list(found.values())
        if not self.files and (lost := self.passed_over.get(UNREACHABLE)):
            raise InputError(f"{name_some(lost)}: no such file or folder. This is a link to nothing.")
        if selection.without:  # `--data corpus/ --valid corpus/held.jsonl` means the folder without that file
            held_out = Listing(selection.without, replace(selection, purpose="validation", without=())).files
            identities = {file.identity for file in held_out}
            self.files = [file for file in self.files if file.identity not in identities] or self.files

    def _pass_over(self, file: str, why: str) -> None:
        self.passed_over.setdefault(why, []).append(file)

    def _files_of(self, name: str) -> Iterator[DataFile]:
        if address := Address.of(name):
            return self._in_bucket(address)
        return self._on_hub(name) if is_address(name) else self._on_disk(name)

    def _in_bucket(self, address: Address) -> Iterator[DataFile]:
        # Only the folder above the first pattern, archive or workbook is listed, since a bucket may be vast.
        plain = [*takewhile(lambda part: not PATTERN.search(part), address.parts)]
        containers = [at for at, part in enumerate(plain[:-1]) if data_suffix(part) in (".zip", *WORKBOOK_SUFFIXES)]
        depth = containers[0] + 1 if containers else len(plain)
        folder, wanted = replace(address, parts=address.parts[:depth]), "/".join(address.parts[depth:])
        there = client.list_files(folder)
        if not there:
            raise InputError(f"{address}: no such file or folder")
        if "" in there:
            copy = copies.fetch(folder.parent, {folder.name: there[""]}, [folder.name])
            yield from self._within(DataFile.at(copy / folder.name, str(folder)), wanted)
            return
        files = self._matching(str(folder), sorted(there, key=lambda file: file.split("/")), wanted)
        copy = copies.fetch(folder, there, files)
        for file in files:
            yield from self._within(DataFile.at(copy / file, str(folder / file)))

    def _on_disk(self, name: str) -> Iterator[DataFile]:
        path = Path(name).expanduser()
        container = next((one for one in path.parents if one.is_file()), None)
        if container and data_suffix(container.name) in (".zip", *WORKBOOK_SUFFIXES):
            yield from self._within(DataFile.at(container), path.relative_to(container).as_posix())
            return
        is_pattern = not path.exists()
        matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if is_pattern else [path]
        if not matches:
            raise InputError(f"{name}: no such file or folder")
        if not is_pattern and path.is_file():
            yield from self._within(DataFile.at(path))
            return
        files: list[Path] = []
        for match in matches:
            if match.is_dir():
                files += self._in_folder(match)
            elif match.is_file():
                files.append(match)
            elif not match.exists():
                self._pass_over(str(match), UNREACHABLE)
            else:
                raise InputError(f"{match} is a pipe or a device. Data is read more than once, so save it to a file.")
        root = Path(os.path.commonpath([match.parent for match in matches])) if is_pattern else path
        loose = {(file.name, file.stat().st_size) for file in files}
        for file in self._of_split(str(root), [file.relative_to(root).as_posix() for file in files], is_pattern):
            for one in self._within(DataFile.at(root / file)):
                if one.member and (PurePosixPath(one.member).name, one.size) in loose:
                    self._pass_over(str(one), "are in an archive that is also unpacked, and are read once")
                else:
                    yield one

    def _in_folder(self, folder: Path) -> list[Path]:
        """Lists the folder's data files. A broken link without an ending may have led to a whole folder of them."""
        inner = []
        for entry in walk(folder):
            name = entry.relative_to(folder)
            if os.path.isfile(entry):  # noqa: PTH113  (Path.is_file may raise)
                inner.append(name.as_posix())
            elif not is_open_folder(entry):
                is_hidden = any(part.startswith(".") or part == "lost+found" for part in name.parts)
                may_be_data = not is_hidden and data_suffix(entry.name) in ("", *DATA_SUFFIXES)
                self._pass_over(str(entry), UNREACHABLE if may_be_data else HIDDEN if is_hidden else UNKNOWN_ENDING)
        if not inner and UNREACHABLE in self.passed_over:
            return []
        return [folder / file for file in self._data_among(str(folder), inner)]

    def _on_hub(self, name: str) -> Iterator[DataFile]:
        data_set, wanted = hub_data.parse(name)
        snapshot = data_set.snapshot(self._selection.revisions)
        there = [file for file in sorted(snapshot.files) if ".." not in PurePosixPath(file).parts]
        container = next((file for file in there if wanted.startswith(f"{file}/")), None)
        files = [container] if container else self._matching(str(data_set), there, wanted, is_on_hub=True)
        if wanted not in there and not PATTERN.search(wanted):
            _require_one_table(str(data_set), {file: snapshot.files[file][0] for file in files})
        self.notes.append(f"{data_set} is read at revision {snapshot.revision}: {name_some(files)}")
        for file in files:
            local = DataFile.at(data_set.download(snapshot, file), f"{data_set}/{file}")
            yield from self._within(local, wanted[len(file) + 1 :] if container else "")

    def _within(self, file: DataFile, wanted: str = "") -> Iterator[DataFile]:
        """The file itself, or the `wanted` part of an archive or a workbook."""
        if file.suffix != ".zip":
            yield replace(file, sheet=wanted)
            return
        with open_archive(file.path, str(file)) as archive:
            sizes = {one.filename: one.file_size for one in archive.infolist() if not one.is_dir()}
        workbook = next((member for member in sizes if wanted.startswith(f"{member}/")), None)
        for member in [workbook] if workbook else self._matching(str(file), sorted(sizes), wanted):
            if data_suffix(member) == ".zip":
                raise InputError(f"{file} holds another archive, {member}. Unpack the outer one.")
            sheet = wanted[len(member) + 1 :] if workbook else ""
            yield DataFile(file.path, f"{file}/{member}", sizes[member], member, sheet)

    def _matching(self, name: str, files: list[str], wanted: str, is_on_hub: bool = False) -> list[str]:
        """Selects from the `files` of an archive or a data set, by a path, a folder or a pattern."""
        if wanted in files:
            return [wanted]
        is_pattern = bool(PATTERN.search(wanted))
        folder = "" if is_pattern or not wanted else f"{wanted}/"
        inner = [file[len(folder) :] for file in files if not wanted or _is_matched(file.split("/"), wanted.split("/"))]
        if not inner:
            raise InputError(f"{name} has no {wanted or 'files'}. It has {name_some(files) or 'nothing'}.")
        if is_on_hub and not is_pattern:
            inner = [file for file in inner if not HUB_COMPANIONS.fullmatch(file)]
        name = f"{name}/{folder}".rstrip("/")
        return [folder + file for file in self._of_split(name, self._data_among(name, inner), is_pattern)]

    def _data_among(self, name: str, files: list[str]) -> list[str]:
        paths = list(map(PurePosixPath, files))
        # A run or a store may lie inside the data folder, and its JSON files are no data.
        ours = {path.parent for path in paths if path.name in ("run.json", "store.json") and len(path.parts) > 1}
        cleaned = {path.parent for path in paths if path.name == CLEANED}
        cleaned &= {path.parent.parent for path in paths if path.parent.name == KEPT}
        has_arrow = any(path.suffix == ".arrow" for path in paths)
        data = []
        for file, path in zip(files, paths, strict=True):
            # ~$ marks the lock of a workbook that is open in Excel.
            if any(part.startswith((".", "~$")) for part in path.parts) or not ours.isdisjoint(path.parents):
                self._pass_over(f"{name}/{file}", HIDDEN)
            elif path.name in (REMOVED, CLEANED) and path.parent in cleaned:
                self._pass_over(f"{name}/{file}", "say what `clean` removed, and were passed over")
            elif COMPANIONS.fullmatch(path.name) or (has_arrow and ARROW_COMPANIONS.fullmatch(path.name)):
                self._pass_over(f"{name}/{file}", "describe the data, and were passed over")
            elif data_suffix(file) not in DATA_SUFFIXES:
                self._pass_over(f"{name}/{file}", UNKNOWN_ENDING)
            else:
                data.append(file)
        if not data:
            held = f" It has {name_some(files)}." if files else ""
            raise InputError(f"{name} holds no data files ({', '.join(DATA_SUFFIXES)}, plain or compressed).{held}")
        return data

    def _of_split(self, name: str, files: list[str], is_pattern: bool) -> list[str]:
        by_split = splits.splits_among(name, files, is_pattern)
        if not by_split:
            return files
        if "validation" in by_split and self._name not in self.with_validation:
            self.with_validation.append(self._name)
        chosen = splits.chosen(name, by_split, self._selection.purpose)
        taken = dict.fromkeys(file for split in chosen for file in by_split[split])
        self.notes.append(f"{name} has splits. Its {' and '.join(chosen)} split is taken: {name_some(list(taken))}")
        for file in files:
            if file not in taken:
                self._pass_over(f"{name}/{file}", OTHER_SPLIT)
        return list(taken)


def _is_matched(parts: list[str], pattern: list[str]) -> bool:
    """As a shell would match the file, or one of its folders."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_is_matched(parts[depth:], pattern[1:]) for depth in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _is_matched(parts[1:], pattern[1:])


def _are_shards(files: list[str]) -> bool:
    """The names of shards differ only in numbers.

    In sft_512 and sft_1024, or in v1 and v2, those do not count parts.
    """
    names = [PurePosixPath(file).name.lower() for file in files]
    if re.search(r"-of-\d|part|shard|chunk|(?<!\d)00", names[0]):
        return True
    numbers = sorted(int("".join(re.findall(r"\d+", name)) or 0) for name in names)
    return numbers[-1] - numbers[0] == len(files) - 1 and not re.search(r"(?<![a-z])v\d", names[0])


def _require_one_table(name: str, sizes: dict[str, int]) -> None:
    """A data set may hold several subsets, or the same one in several forms. Only shards belong together."""
    alike: dict[str, list[str]] = {}
    for file in sizes:
        path = PurePosixPath(file)
        alike.setdefault(str(path.with_name(SHARD_NUMBERS.sub("*", path.name))), []).append(file)
    tables: dict[str, list[str]] = {}
    for pattern, files in alike.items():
        tables |= {pattern: files} if len(files) > 1 and _are_shards(files) else {file: [file] for file in files}
    if len(set(splits.marks_of(list(tables)).values())) < len(tables):
        choices = {table: sum(map(sizes.__getitem__, files)) for table, files in tables.items()}
        listed = name_some([f"{choice} ({show_bytes(size)})" for choice, size in choices.items()], most=30)
        raise InputError(
            f"{name} holds several kinds of file: {listed}. Name the one to read, as in {name}/{next(iter(choices))}, "
            "or give a pattern."
        )
