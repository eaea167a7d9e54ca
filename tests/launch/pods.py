"""What a kubelet does for a pod of a JobSet, done with folders and local processes."""

import base64
import re


def pod_of(objects):
    [replicated] = objects["JobSet"]["spec"]["replicatedJobs"]
    return replicated["template"]["spec"]["template"]["spec"]


def command_and_variables(objects, folder, index=0, restarts=0):
    """Writes the ConfigMap into `folder`, and returns how the pod with that index starts."""
    pod, files = pod_of(objects), objects["ConfigMap"]
    [container] = pod["containers"]
    wanted = {"name": files["metadata"]["name"]}
    [volume] = [each["name"] for each in pod["volumes"] if each.get("configMap") == wanted]
    [mount] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume]
    folder.mkdir(exist_ok=True)
    for name, text in files["data"].items():
        (folder / name).write_bytes(text.encode())
    for name, encoded in files["binaryData"].items():
        (folder / name).write_bytes(base64.b64decode(encoded))

    variables = {"TMPDIR": str(folder.parent)}
    for source in container["envFrom"]:
        assert source["secretRef"]["name"] == objects["Secret"]["metadata"]["name"]
        variables |= {k: base64.b64decode(v).decode() for k, v in objects["Secret"]["data"].items()}
    fields = {
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']": str(restarts),
    }
    for each in container["env"]:
        value = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[each["name"]] = value
    command = [word.replace(mount, str(folder)) for word in container["command"]]
    assert not re.search(r"\$[$(]", str([command, container["env"]])), "a kubelet would expand it"
    return command, variables
