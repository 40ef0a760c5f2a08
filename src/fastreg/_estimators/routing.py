"""Default requests for scikit-learn's metadata routing."""

from typing import Any

from sklearn.utils.metadata_routing import AutoRequestMixin, get_routing_for_object


class MetadataRequestMixin(AutoRequestMixin):
    """Requests ``sample_weight``, ``offset``, ``clusters`` and ``time`` wherever they are taken.

    As in scikit-learn, ``groups`` is requested only if the splitter in ``cv`` requires it, so that
    groups for an outer splitter do not change the inner folds. ``set_fit_request`` overrides both.
    """

    def get_metadata_routing(self) -> Any:
        """The metadata that each method requests, for scikit-learn's routing."""
        requests = super().get_metadata_routing()
        for method in (requests.fit, requests.partial_fit, requests.predict, requests.score):
            method.add_auto_request(*method.requests.keys() & {"offset", "clusters", "time"})
        if requests.fit.requests.get("groups", False) is None:
            requests.fit.add_request(param="groups", alias=self._requires_groups())
        return requests

    def _requires_groups(self) -> bool:
        return bool(get_routing_for_object(getattr(self, "cv", None)).consumes("split", ["groups"]))
