import json

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from work import tokenise


def serve(request, model=None):
    return JsonResponse({"tokens": tokenise(json.loads(request.body)["text"], model is not None)})


urlpatterns = [path(each, serve) for each in ("embed", "classify", "models/<model>/rerank")]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test")
app = get_wsgi_application()
