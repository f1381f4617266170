"""Foresees the daemon's refusals, so that `top` asks for no confirmation in vain. In doubt, the daemon decides."""

import grp
import os

from gpuq.config import read_settings
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.host.accounts import user_name


def is_me(user: str) -> bool:
    return user == user_name(os.getuid())


def may_be_admin(home: Home) -> bool:
    if not os.geteuid() or not home.is_lab:
        return True
    try:
        group = read_settings(home.config).host.admin_group
        return bool(group and grp.getgrnam(group).gr_gid in (os.getegid(), *os.getgroups()))
    except Refused, KeyError, ValueError:
        return True
