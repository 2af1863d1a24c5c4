"""What is special to `load(mmap=True)`. Each round trip in `test_saves.py` maps its file too."""

import gc
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import marlspec as ms
from tests.data.teams import is_group, parent_of, team
from tests.storage.equality import anatomy
from tests.storage.test_saves import FILE, small


def mapped(folder):
    return ms.load(folder, mmap=True)[0]


def test_neither_a_write_nor_a_later_save_crosses_over(tmp_path):
    data = parent_of(team(lead=(4,)))
    ms.save(tmp_path, data)
    content, first, second = (tmp_path / FILE).read_bytes(), mapped(tmp_path), mapped(tmp_path)
    assert is_group(first[torch.tensor([3, 0])])
    first.zero_()
    assert not first["agents", "reward"].any()
    assert (tmp_path / FILE).read_bytes() == content
    ms.save(tmp_path, small())
    assert anatomy(second) == anatomy(data)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_file_stays_open_and_the_mapping_goes_with_its_last_view(tmp_path):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    ms.save(tmp_path, torch.arange(9))
    files = len(list(Path("/proc/self/fd").iterdir()))
    views = [mapped(tmp_path)[i:] for i in range(5)]
    assert len(list(Path("/proc/self/fd").iterdir())) <= files
    assert mappings() == 5
    assert [view[0].item() for view in views] == list(range(5))
    del views
    assert mappings() == 0


def test_each_entry_has_its_own_aligned_storage(tmp_path):
    data = TensorDict(a=torch.ones(9), b=torch.ones(2), odd=torch.ones(3, dtype=torch.int8))
    ms.save(tmp_path, data.set("complex", torch.tensor([1j], dtype=torch.complex128)))
    for tensor in mapped(tmp_path).values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.data_ptr() % tensor.itemsize == 0


def test_every_cut_is_called_that(tmp_path):
    ms.save(tmp_path, small(), ms.DiscreteTensorSpec(2))
    whole = (file := tmp_path / FILE).read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        message = f"{re.escape(str(file))}: truncated: expected at least .* found {length:,}$"
        with pytest.raises(ms.SpecError, match=message):
            mapped(tmp_path)
    for other in whole + b"\n", b"some notes of mine":
        file.write_bytes(other)
        with pytest.raises(ms.SpecError, match="damaged"):
            mapped(tmp_path)


def test_only_a_changed_byte_of_the_data_changes_the_result(tmp_path):
    spec = ms.DiscreteTensorSpec(2)
    ms.save(tmp_path, small(), spec)
    whole, changing = (tmp_path / FILE).read_bytes(), []
    for i in range(len(whole)):
        (tmp_path / FILE).write_bytes(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :])
        try:
            data, found = ms.load(tmp_path, mmap=True)
        except ms.SpecError:
            continue
        if (anatomy(data), found) != (anatomy(small()), spec):
            changing.append(i)
    start = whole.index(small()["x"].numpy().tobytes())
    assert changing == list(range(start, start + 12))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file, and overcommitting")
def test_a_file_larger_than_the_memory(tmp_path):
    ms.save(tmp_path, torch.tensor([False, True]))
    whole, size = (tmp_path / FILE).read_bytes(), 2**40
    start = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:start])
    # The bools come last, so they can grow into a hole at the end of the file.
    header["bool"]["data_offsets"][1] += size
    text = json.dumps(header).encode()
    (tmp_path / FILE).write_bytes(len(text).to_bytes(8, "little") + text + whole[start:])
    os.truncate(tmp_path / FILE, (tmp_path / FILE).stat().st_size + size)
    try:
        assert mapped(tmp_path).tolist() == [False, True]
    finally:
        (tmp_path / FILE).unlink()
