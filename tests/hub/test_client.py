import httpx2
import huggingface_hub as hf
import pytest

from tdahub.errors import HubError
from tdahub.hub.repo import Repo
from tdahub.hub.resources import check_license, download_model
from tdahub.hub.transport import Unreachable
from tests.hub.faults import cut_off, drop_before, error_before, inject


def test_a_user_s_own_session_still_sends_and_other_requests_keep_their_errors(hub):
    seen = []
    hooks = {"request": [lambda request: seen.append(request.headers["X-Lab"])]}
    hf.set_client_factory(
        lambda: httpx2.Client(headers={"X-Lab": "a"}, event_hooks=hooks, trust_env=False)
    )
    inject(hub, "whoami", error_before)
    assert Repo("alice/x", "alice").user() == "alice"
    inject(hub, "whoami", error_before)
    with pytest.raises(hf.errors.HfHubHTTPError, match="503"):
        hf.whoami("alice")
    assert seen == ["a"] * 3


@pytest.mark.parametrize("fault", [error_before, drop_before])
def test_with_the_hub_down_a_model_without_a_revision_is_the_cached_one(hub, fault):
    api = hf.HfApi(token="alice")
    api.create_repo("alice/model")
    commit = api.upload_file(
        path_or_fileobj=b"{}", path_in_repo="config.json", repo_id="alice/model"
    )
    download_model("alice/model", None)
    inject(hub, "", fault, times=100)
    assert download_model("alice/model", None).name == commit.oid
    with pytest.raises(Unreachable):
        download_model("alice/other", None)


def test_a_licence_outside_the_hub_s_list_is_refused_when_asked_and_at_the_commit(hub):
    check_license("cc-by-4.0")
    with pytest.raises(HubError, match="'cc-by'.*one of.*cc-by-4.0"):
        check_license("cc-by")
    repo = Repo("alice/x", "alice")
    repo.prepare()
    with pytest.raises(HubError, match="license"):
        repo.commit({"README.md": b"---\nlicense: cc-by\n---\n"}, "Add", parent=repo.resolve())


def test_a_download_that_is_cut_off_goes_on_where_it_stopped(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1000)
    repo, content = Repo("alice/x", "alice"), bytes(range(250)) * 40
    repo.prepare()
    commit = repo.commit({"large.bin": content}, "Add", parent=repo.resolve())
    requests = inject(hub, "GET .*large", lambda answer: answer(), times=2)
    inject(hub, "GET .*large", cut_off)
    repo.download(commit, "large.bin", repo.files(commit)["large.bin"], tmp_path / "large.bin")
    assert (tmp_path / "large.bin").read_bytes() == content
    assert [request.headers.get("Range") for request in requests] == [None, "bytes=9000-"]
