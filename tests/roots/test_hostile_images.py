"""An image's links and settings decide nothing about what protects the host."""

import errno
from pathlib import Path

import pytest

import agentcell
from support import attempt, sh
from support.roots import needs_debian

pytestmark = [needs_debian, pytest.mark.also_as_root]


def links(**targets):
    return [(name.replace("_", "/"), 0o777, 0, Path(target)) for name, target in targets.items()]


@pytest.mark.parametrize(
    ("files", "place"),
    [
        (links(work="/srv/x"), "/srv/x"),
        (links(work="/srv/x/back", srv_x_back="/srv/x"), "/srv/x"),  # The grant covers a link that leads to it.
        (links(work="/dev/shm/a/b"), "/dev/shm/*/b"),
    ],
)
def test_a_grant_is_guarded_wherever_links_take_it(derive, repo, files, place):
    (repo / "key.pem").write_text("secret")
    with agentcell.Cell(image=derive(files), bind=f"{repo}:/work", hide="*.pem", allow_history=True) as cell:
        found = sh(f"mv /dev/shm/a /dev/shm/moved || true; echo {place}", cell).strip()
        assert attempt(f"open('{found}/key.pem')", cell) == errno.EACCES
        sh(f"cd {found}; echo 2 >file; echo evil >.git/hooks/pre-commit; echo evil >.envrc", cell)
    assert (repo / "file").read_text() == "2\n"
    assert not (repo / ".git/hooks/pre-commit").exists() and not (repo / ".envrc").exists()


def test_an_overlay_may_cover_a_link_that_leads_to_it(derive, repo):
    image = derive(links(work="/srv/x/back", srv_x_back="/srv/x"))
    assert sh("cd /srv/x; mv .git moved; cat file", image=image, overlay=f"{repo}:/work") == "1\n"


@pytest.mark.parametrize("path", ["/a" * 3000, "/a/.." * 800])
def test_a_path_with_too_many_names_is_refused(derive, repo, path):
    for image in (derive(WorkingDir=path), derive(Env=[f"HOME={path}"]), derive(links(etc=path[:4000] + "/b"))):
        with pytest.raises(agentcell.InvalidPolicy, match="more than 256 names"):
            sh("true", image=image, project=repo)
    assert sh("pwd", image=derive(WorkingDir="/a" * 250, Env=["HOME=" + "/b" * 250])) == "/a" * 250 + "\n"
