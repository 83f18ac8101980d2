"""Every dialect's routes, served on one port."""

from trimtab.dialects.openai import routes as openai
from trimtab.dialects.route import Route

ROUTES: tuple[Route, ...] = (*openai.ROUTES,)
