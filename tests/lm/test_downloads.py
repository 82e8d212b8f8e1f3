"""Models from the hub. A folder stands in for its cache, and functions for its server."""

import json
import shutil
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import errors

from support.errors import UserError
from support.lm.hub import model_folder

COMMIT = "a" * 40


@pytest.fixture
def cached(tiny, monkeypatch):
    """A download that stopped before the chat template."""
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    repository = Path("cache/models--owner--name").resolve()
    snapshot = shutil.copytree(tiny, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    names = ["README.md", "chat_template.jinja", *(path.name for path in snapshot.iterdir())]
    write_tree_cache(str(repository), COMMIT, dict.fromkeys(names, TreeCacheEntry(1, COMMIT)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    return snapshot


@pytest.mark.parametrize("keeps_its_list", [True, False])
def test_an_interrupted_download_is_completed_once(cached, monkeypatch, keeps_its_list):
    def download(name, **_):
        (cached / "chat_template.jinja").write_text(json.dumps(name))
        return cached

    if not keeps_its_list:
        shutil.rmtree(cached.parents[1] / "trees")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert (model_folder("owner/name", weights=True) / "chat_template.jinja").is_file()
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    assert model_folder("owner/name", weights=True) == cached


def test_offline_an_interrupted_download_is_refused(cached, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="could not be downloaded"):
        model_folder("owner/name")


def refusal(kind, status):
    request = httpx2.Request("GET", "https://example.invalid")
    return kind("no", response=httpx2.Response(status, request=request))


def wrapped(cause):
    error = errors.LocalEntryNotFoundError("no")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (httpx2.RemoteProtocolError("peer closed connection"), "the connection"),
        (RuntimeError("CAS service error"), "run again"),
        (refusal(errors.GatedRepoError, 403), "is gated. Accept its terms"),
        (refusal(errors.RepositoryNotFoundError, 401), "no such model"),
        (wrapped(refusal(errors.HfHubHTTPError, 429)), "rate limit"),
    ],
)
def test_a_failed_download_names_its_cause(cached, monkeypatch, error, message):
    def download(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match=message):
        model_folder("owner/name")
