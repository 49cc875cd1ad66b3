import socket

import pytest

from sparktf._platform import addresses


@pytest.mark.parametrize(
    "wanted, found",
    [
        ("", "10.0.0.1"),
        ("lo", "127.0.0.1"),
        ("127.0.0.0/8", "127.0.0.1"),
        (" 192.0.2.7 ", "192.0.2.7"),  # behind NAT it is none of the host's own
        ("2001:db8::7", "[2001:db8::7]"),
        ("[2001:db8::7]", "[2001:db8::7]"),
    ],
)
def test_a_network_an_interface_or_an_address(wanted, found):
    assert addresses.announced("10.0.0.1", {addresses.VARIABLE: wanted}) == found


@pytest.mark.parametrize("wanted", ["203.0.113.0/24", "10.0.0.0/99"])
def test_what_names_no_address_is_refused_with_those_that_exist(wanted):
    with pytest.raises(OSError, match=r"(?s)SPARKTF_ADDRESS is .*'lo'.*'127.0.0.1'"):
        addresses.announced("10.0.0.1", {addresses.VARIABLE: wanted})


def test_listening_on_both_families():
    with addresses.listen_everywhere(2) as listener:
        for host in ["127.0.0.1", *["::1"] * (listener.family == socket.AF_INET6)]:
            with socket.create_connection((host, listener.getsockname()[1]), 5) as connection:
                assert connection.getpeername()[0] == host
