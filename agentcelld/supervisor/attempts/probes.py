"""Recognising what programs try as a matter of course, and do without."""

import re

from agentcelld.plan.spec import PROBED_CALLS

_NOISE = re.compile(
    r"""
    ^/(proc|dev/(pts|fd|shm|tty|log|std\w+)|run/(nscd|systemd)|var/run/nscd|sys/(fs|kernel|devices/system))(/|$)
    | /(locale-langpack|gconv|glibc-hwcaps|__pycache__|(lib|share)/locale)(/|$)
    | /(\.\w+_history|\.lesshst|\.viminfo)$
    | \.(pyc|mo)(\.\d+)?$
    """,
    re.VERBOSE,
)
_LOOKED_FOR = re.compile(
    r"""
    ^/etc/(ld\.so\.|selinux|localtime|timezone|gai\.conf|nsswitch|resolv|host|passwd|group|machine-id|profile|bash)
    | /(locale|\.?terminfo|\.cache|\.git|charset\.alias)(/|$)
    | /(\.inputrc|\.bashrc|\.bash_\w+|\.profile|\.hushlogin|pyvenv\.cfg)$
    """,
    re.VERBOSE,
)
_HOSTS = re.compile(
    r"""
    (^|[.-])(telemetry|analytics|metrics|stats|statsig|sentry|datadoghq|segment|posthog|amplitude|mixpanel|bugsnag
    |honeycomb|newrelic|launchdarkly|growthbook|applicationinsights|clearcut|otel|crash|tracking|beacon|updates?)[.-]
    | ^play\.googleapis\.com | ^metadata\.google\.internal | ^169\.254\.169\.254
    """,
    re.VERBOSE,
)
_OPENING_SESSIONS = {"su", "runuser", "sudo", "login", "sshd", "sshd-session", "cron", "crond"}  # with pam_keyinit
_LIBUV_RING = 256  # entries. Every Node program asks for this ring as it starts, and falls back to epoll.


def is_noise(path: str) -> bool:
    return bool(_NOISE.search(path))


def is_routine_lookup(path: str) -> bool:
    """Such a path matters only if it is written to, or if the command complains of it."""
    return bool(_LOOKED_FOR.search(path))


def is_telemetry(target: str) -> bool:
    return bool(_HOSTS.search(target))


def is_routine_call(name: str, first_argument: int, program: str) -> bool:
    if name == "keyctl":
        return program in _OPENING_SESSIONS
    return name in PROBED_CALLS or (name == "io_uring_setup" and first_argument == _LIBUV_RING)
