class ModelService:
    def __init__(self, module, folder):
        self._module, self._folder = module, folder

    def invoke_handler(self, name, inputs):
        inputs.properties.update(model_dir=self._folder)
        return vars(self._module)[name](inputs)

    async def invoke_handler_async(self, name, inputs):
        return await self.invoke_handler(name, inputs)


def get_annotated_function(folder, mark):
    """None of the tests' models has a formatter."""
    return
