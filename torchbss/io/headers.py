"""How much audio a file holds, where its header says otherwise."""

import re
from pathlib import Path

import soundfile

NOTICED_SECONDS = 0.01
_SAMPLE_BYTES = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_SAMPLE_BYTES |= dict.fromkeys(["PCM_S8", "PCM_U8", "ULAW", "ALAW"], 1)
_SIZES = re.compile(
    r"^ *(?:RIF[FX]|riff|Riff size|FORM|data|Data Size|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
_METADATA = re.compile(rb"\0{0,7}(ID3|TAG|(?!RIFF|RF64|FORM)[A-Za-z_][\w ]{3})")
_OPEN_ENDED = {2**31 - 1, 2**31, 2**32 - 1}  # what a program states that writes to a pipe


def surplus_seconds(path: Path, file: soundfile.SoundFile) -> float:
    """The uncompressed audio past the end that the header states. It is negative if the file ends early."""
    if file.subtype not in _SAMPLE_BYTES or file.format == "FLAC":
        return 0.0
    bytes_a_second = _SAMPLE_BYTES[file.subtype] * file.channels * file.samplerate
    # libsndfile logs the size of the whole file and then that of its audio, where they are wrong.
    stated, held = map(int, [(0, 0), *_SIZES.findall(file.extra_info)][-1])
    if stated > held:
        return 0.0 if stated in _OPEN_ENDED else (held - stated) / bytes_a_second
    with path.open("rb") as raw, soundfile.SoundFile(raw) as again:
        again.seek(again.frames)
        left = path.stat().st_size - raw.tell()
        return 0.0 if _METADATA.match(raw.read(11)) else left / bytes_a_second
