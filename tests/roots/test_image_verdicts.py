import pytest

import agentcell
from support.roots import DEBIAN


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_each_verdict_in_an_image(user):
    with agentcell.Cell(image=DEBIAN, pids=8) as cell:

        def limit(line, **options):
            return cell.run(["sh", "-c", line], user=user, timeout=60, cwd="/tmp", **options).limit

        assert limit("while :; do :; done & wait", cpu_time=0.05) == "cpu_time"
        assert limit("yes > /dev/stdout", output_limit=10, max_output=None) == "output_limit"
        assert limit("ulimit -f unlimited; trap '' XFSZ; yes > out; exit 1", file_size=1000) == "file_size"
        assert limit("kill -XFSZ $$", file_size=1000) is None
        assert limit("while :; do sleep 60 & done") == "pids"
