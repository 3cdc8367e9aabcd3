# Add to .gitlab-ci.yml.
leaks:
  image: python:3.12 # not slim or alpine: installing needs a C compiler and glibc
  variables:
    LEAKHUNT_SOURCE: git+https://github.com/OWNER/leakhunt@main # better, pin a commit
  before_script:
    - pip install -r requirements.txt
    - python -m venv /tmp/leakhunt
    - /tmp/leakhunt/bin/pip install "$LEAKHUNT_SOURCE"
  script:
    - /tmp/leakhunt/bin/leakhunt gate scenario.py --python python --out leaks --junit leaks/junit.xml
  artifacts:
    when: always
    paths:
      - leaks/
    reports:
      junit: leaks/junit.xml
