"""A header's arrays of strings are read a block at a time."""

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.pack.gguf_file import read_gguf


@given(strings=st.lists(st.text(max_size=30), min_size=1), block_bytes=st.integers(1, 200))
def test_strings_come_out_as_the_gguf_package_wrote_them(tmp_path_factory, strings, block_bytes):
    writer = gguf.GGUFWriter(path := tmp_path_factory.getbasetemp() / "strings.gguf", "any")
    writer.add_array("strings", strings)
    writer.add_uint32("after", 7)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("strata.pack.gguf_file._BLOCK_BYTES", block_bytes)
        metadata = read_gguf(path).metadata
    assert (metadata["strings"], metadata["after"]) == (strings, 7)
