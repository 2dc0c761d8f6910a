"""The URL guard, with a stub resolver and transport: nothing here is dialled."""

import asyncio
import base64

import httpx
import pytest

from baton.config import Config
from baton.errors import BadRequest
from baton.server.media.fetch import Fetcher

PUBLIC, OTHER = "93.184.215.14", "2606:2800::1"
HOSTS = {"pictures.test": [PUBLIC], "inside.test": ["10.0.0.5"], "both.test": [PUBLIC, "127.0.0.1"]}


class Web:
    def __init__(self, answer=lambda request: httpx.Response(200, content=b"picture"), hosts=HOSTS):
        self.requests, self._answer, self._hosts = [], answer, hosts

    def read(self, source, allowed_networks=(), allowed_folders=(), **limits):
        async def resolve(host):
            return self._hosts.get(host, [host])

        def handle(request):
            self.requests.append(request)
            return self._answer(request)

        config = Config(media={"allowed_networks": allowed_networks, "allowed_folders": allowed_folders}, limits=limits)
        return asyncio.run(Fetcher(config, resolve, httpx.MockTransport(handle)).read(source, "image"))


def redirect(place):
    return lambda request: httpx.Response(302, headers={"location": place})


def test_the_address_that_was_checked_is_the_one_dialled():
    web = Web()
    assert web.read("https://me:secret@pictures.test:8443/a.png?size=2") == b"picture"
    [request] = web.requests
    assert (request.url.host, request.url.port, request.url.raw_path) == (PUBLIC, 8443, b"/a.png?size=2")
    assert (request.headers["host"], request.extensions["sni_hostname"]) == ("pictures.test:8443", "pictures.test")
    assert request.headers["authorization"] == "Basic bWU6c2VjcmV0"


@pytest.mark.parametrize(
    "host",
    [
        *("inside.test", "both.test", "127.0.0.1", "0.0.0.0", "192.168.1.1", "100.64.0.1", "224.0.0.1"),
        *("169.254.169.254", "168.63.129.16", "[::1]", "[fe80::1]", "[fd00:ec2::254]", "[fec0::1]"),
        *("[::ffff:127.0.0.1]", "[::10.0.0.1]", "[2002:a00:1::]", "[64:ff9b::a9fe:a9fe]"),
    ],
)
def test_a_private_address_is_refused_at_once_and_after_a_redirect(host):
    web = Web(redirect(f"http://{host}/"))
    for url in (f"http://{host}/", "http://pictures.test/"):
        with pytest.raises(BadRequest, match="private or local"):
            web.read(url)
    assert [request.url.host for request in web.requests] == [PUBLIC]


def test_the_configuration_can_allow_a_network():
    assert Web().read("http://inside.test/", allowed_networks=["10.0.0.0/8"]) == b"picture"
    with pytest.raises(BadRequest, match="private"):
        Web().read("http://127.0.0.1/", allowed_networks=["10.0.0.0/8"])


def test_a_redirect_is_followed_and_another_address_tried():
    def answer(request):
        if request.url.host == OTHER:
            raise httpx.ConnectError("no route")
        return httpx.Response(200, content=b"moved") if request.url.path == "/b/new" else redirect("new")(request)

    assert Web(answer, {"pictures.test": [OTHER, PUBLIC]}).read("http://pictures.test/b/old") == b"moved"


async def endless(piece):
    while True:
        await asyncio.sleep(0.001)
        yield piece


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (redirect("/again"), "redirects more than 5"),
        (redirect("file:///etc/hostname"), "valid http"),
        (lambda request: httpx.Response(404), "status 404"),
        (lambda request: httpx.Response(200, content=endless(b"x" * 600)), "limit of 1,000 bytes"),
        (lambda request: httpx.Response(200, content=endless(b"")), "within 1 seconds"),
        (lambda request: httpx.Response(200, headers={"content-length": "1001"}, content=endless(b"")), "limit of"),
        (lambda request: httpx.Response(200, headers={"content-encoding": "gzip"}, content=endless(b"")), "compress"),
    ],
)
def test_a_download_has_limits(answer, reason):
    with pytest.raises(BadRequest, match=reason):
        Web(answer).read("http://pictures.test/", media_bytes=1000, fetch_seconds=1)


@pytest.mark.parametrize("url", ["", "a.png", "ftp://pictures.test/a", "http://", "http://pictures.test:99999", "\0"])
def test_what_is_no_url_is_named(url):
    with pytest.raises(BadRequest, match="valid http"):
        Web().read(url)


@pytest.mark.parametrize("source", [b"four", "data:,four"])
def test_the_size_limit_holds_without_a_download_too(source):
    assert Web().read(source, media_bytes=4) == b"four"
    with pytest.raises(BadRequest, match="limit of 3 bytes"):
        Web().read(source, media_bytes=3)


def test_a_file_is_read_only_inside_an_allowed_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "a b").write_text("mine")
    (tmp_path / "media-secret").write_text("theirs")
    (folder / "link").symlink_to(tmp_path / "media-secret")
    assert Web().read((folder / "a b").as_uri(), allowed_folders=[folder]) == b"mine"
    for name, folders in (("/a b", []), ("/link", [folder]), ("/../media-secret", [folder]), ("-secret", [folder])):
        with pytest.raises(BadRequest, match="allowed_folders"):
            Web().read(f"file://{folder}{name}", allowed_folders=folders)


@pytest.mark.parametrize(
    "encode", [base64.encodebytes, base64.urlsafe_b64encode, lambda data: base64.b64encode(data)[:-2]]
)
def test_base64_is_read_as_people_send_it(encode):
    assert Web().read("data:x/y;base64," + encode(bytes(range(256))).decode()) == bytes(range(256))
