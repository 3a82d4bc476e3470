import subprocess
from pathlib import Path

from moiety.request_schema import FIELDS, PROMPT_FIELDS, RequestFields

ROOT = Path(__file__).parents[2]


def test_committed_stubs_describe_the_current_protos(tmp_path):
    """Compares descriptors, not text, which differs between releases of protoc."""
    subprocess.run([ROOT / "scripts" / "generate_stubs.sh", tmp_path], check=True)

    def descriptors(package):
        lines = (line for path in sorted(package.glob("moiety/v1/*_pb2.py")) for line in path.read_text().splitlines())
        return [line for line in lines if "AddSerializedFile" in line]

    assert len(descriptors(tmp_path)) == len(list(ROOT.glob("proto/moiety/v1/*.proto")))
    assert descriptors(ROOT / "python") == descriptors(tmp_path), "run scripts/generate_stubs.sh"


def test_the_typed_keywords_are_the_fields_of_the_proto():
    of_text = {"stop", "include_stop_str_in_output", "add_special_tokens", "skip_special_tokens"}
    keywords = RequestFields.__optional_keys__ - {"raise_errors", "fit_context", *of_text}
    assert keywords == {field.name for field in FIELDS}.union(PROMPT_FIELDS), "run scripts/generate_stubs.sh"
