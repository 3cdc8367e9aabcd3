from flask import Flask, request
from work import tokenise

app = Flask(__name__)


@app.post("/embed")
@app.post("/classify")
@app.post("/models/<model>/rerank")
def serve(model=None):
    return {"tokens": tokenise(request.json["text"], model is not None)}
