name: leakhunt gate
description: Soaks scenarios, fails on a leak or a broken budget, and uploads the report.

inputs:
  target:
    description: A scenario or a plan. If empty, leakhunt.toml, or [tool.leakhunt] in pyproject.toml.
    default: ""
  arguments:
    description: More options of `leakhunt gate`, separated by spaces, with no quoting.
    default: ""
  python:
    description: The interpreter that has your packages. Make it empty if the plan names its own.
    default: python
  extras:
    description: Extras of leakhunt to install, such as `gpu dask`.
    default: ""
  install-allocators:
    description: Allocators to install first, such as `jemalloc mimalloc`.
    default: ""
  working-directory:
    description: Where the gate runs.
    default: "."
  artifact-name:
    description: The name of the uploaded report. Each job of a matrix needs its own.
    default: leakhunt

outputs:
  exit-status:
    description: That of `leakhunt gate`.
    value: ${{ steps.gate.outputs.exit-status }}
  folder:
    description: The folder with report.html, result.json and junit.xml.
    value: ${{ steps.gate.outputs.folder }}

runs:
  using: composite
  steps:
    # leakhunt gets its own Python and packages, so that the job's stay as they are.
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.13"
        update-environment: false

    - name: Install leakhunt
      shell: bash
      env:
        HOST_PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        ALLOCATORS: ${{ inputs.install-allocators }}
      run: |
        venv=$RUNNER_TEMP/leakhunt-venv
        libraries=${HOST_PYTHON%/bin/*}/lib
        LD_LIBRARY_PATH=$libraries "$HOST_PYTHON" -m venv --clear --without-pip "$venv"
        # That Python looks for libpython where GitHub's own machines keep it, and a container or
        # a self-hosted runner keeps it elsewhere. LD_LIBRARY_PATH would also reach the Python that
        # is soaked, and could give it the wrong libpython. So the path is linked into our own.
        rm "$venv"/bin/python*
        echo 'int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }' |
          cc -x c - -x none "$libraries"/libpython3.*.so -o "$venv/bin/python" \
            -Wl,--disable-new-dtags -Xlinker -rpath -Xlinker "$libraries"
        "$venv/bin/python" -m ensurepip > /dev/null
        read -r -d '' -a extras <<< "${EXTRAS//,/ }" || true
        list=$(IFS=,; echo "${extras[*]}")
        "$venv/bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH${list:+[$list]}"
        read -r -d '' -a allocators <<< "$ALLOCATORS" || true
        if (( ${#allocators[@]} )); then
          "$venv/bin/leakhunt" allocators install "${allocators[@]}"
        fi

    - name: Gate
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        LEAKHUNT_TARGET: ${{ inputs.target }}
        LEAKHUNT_ARGUMENTS: ${{ inputs.arguments }}
        LEAKHUNT_PYTHON: ${{ inputs.python }}
      run: |
        folder=$(mktemp -d "$RUNNER_TEMP/leakhunt-XXXXXX")
        echo "folder=$folder" >> "$GITHUB_OUTPUT"
        read -r -d '' -a arguments <<< "$LEAKHUNT_ARGUMENTS" || true
        status=0
        "$RUNNER_TEMP/leakhunt-venv/bin/leakhunt" gate \
          ${LEAKHUNT_PYTHON:+--python "$LEAKHUNT_PYTHON"} --junit "$folder/junit.xml" \
          --out "$folder" ${LEAKHUNT_TARGET:+"$LEAKHUNT_TARGET"} "${arguments[@]}" || status=$?
        echo "exit-status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"

    - name: Upload the report
      if: always() && steps.gate.outputs.folder != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ steps.gate.outputs.folder }}
        if-no-files-found: ignore
