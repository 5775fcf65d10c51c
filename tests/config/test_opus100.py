"""The preset `opus100`, against a server on loopback that has the layout of OPUS-100."""

import functools
import http.server
import io
import random
import tarfile
import threading

import pytest

import gshard_moe

HOST = "https://object.pouta.csc.fi"
WITHOUT_HELD_OUT = {"an", "dz", "hy", "mn", "yo"}
SIZES = {"train": 12, "dev": 2, "test": 3}
WORDS = {"en": ["the", "house", "is", "very", "small"], "other": ["жук", "дом", "был", "там"]}


@pytest.fixture
def host(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def publish(folder, language):
    """One archive. Its English lines have 3 words, and the others 6."""
    pair = "-".join(sorted([language, "en"]))
    path = folder / f"OPUS-100/v1.0/opus-100-corpus-{pair}-v1.0.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    chance = random.Random(language)
    with tarfile.open(path, "w:gz") as archive:
        for split in ["train"] if language in WITHOUT_HELD_OUT else SIZES:
            for side, words, count in (language, WORDS["other"], 6), ("en", WORDS["en"], 3):
                lines = (" ".join(chance.choices(words, k=count)) for _ in range(SIZES[split]))
                text = "".join(f"{line}\n" for line in lines).encode()
                name = f"opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-{split}.{side}"
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))


def checked(host, *overrides):
    """What `check` finds in each direction, with the preset's host replaced."""
    data = gshard_moe.load_config("opus100").data
    changes = ["data.vocab={size: 400, target_size: 400}", *overrides]
    for split in SIZES:
        [source] = getattr(data, split)
        assert source.path.startswith(f"{HOST}/")
        changes.append(f"data.{split}={source.path.replace(HOST, host)}")
    return gshard_moe.check(gshard_moe.load_config("opus100", changes))["directions"]


def test_all_99_languages_are_found_and_five_have_only_training_text(tmp_path, host):
    directions = gshard_moe.load_config("opus100").data.directions
    languages = {direction.removesuffix("-en") for direction in directions}
    assert len(languages) == 99 and languages > WITHOUT_HELD_OUT
    for language in languages:
        publish(tmp_path, language)
    found = checked(host)
    assert found.keys() == set(directions)
    for direction, entry in found.items():
        is_bare = direction.removesuffix("-en") in WITHOUT_HELD_OUT
        assert [entry[split] for split in SIZES] == ([12, 0, 0] if is_bare else [12, 2, 3])
        assert entry["source"]["mean_tokens"] > entry["target"]["mean_tokens"]


def test_the_same_archives_serve_from_english(tmp_path, host):
    for language in "de", "fr", "yo":
        publish(tmp_path, language)
    found = checked(host, "data.directions=[en-de, en-fr, en-yo]")
    assert {name: entry["test"] for name, entry in found.items()} == {
        "en-de": 3,
        "en-fr": 3,
        "en-yo": 0,
    }
    assert all(x["source"]["mean_tokens"] < x["target"]["mean_tokens"] for x in found.values())
