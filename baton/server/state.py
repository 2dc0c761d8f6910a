"""What a gateway keeps from one request to the next. Other threads call its methods."""

from collections import defaultdict

from baton.config import Config
from baton.errors import ApiError
from baton.server.access import Access
from baton.server.exchange import Exchange
from baton.server.media.fetch import Fetcher
from baton.server.media.links import LinkStore
from baton.server.pipelines.context import Commons
from baton.server.rates import Rate


class GatewayState:
    def __init__(self, config: Config, links: LinkStore) -> None:
        self.config, self.access, self.commons = config, Access(config), Commons(Fetcher(config), links)
        self.rates = defaultdict[str, Rate](Rate)  # by the key's name
        self.exchanges: set[Exchange] = set()  # those under way

    def reconfigure(self, config: Config) -> None:
        """Applies other keys and limits to the requests that come from now on."""
        self.config, self.access, self.commons.fetcher = config, Access(config), Fetcher(config)

    def end_requests(self, error: ApiError) -> None:
        """Has every request that is under way fail with this error."""
        for exchange in list(self.exchanges):
            exchange.interrupt(error)
