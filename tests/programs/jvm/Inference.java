package com.acme.search;

import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtSession;
import java.util.Map;

/** Runs a model in a loop. Its arguments are the model, a fault, and whether that is cured. */
public class Inference {
    static final OrtEnvironment ENVIRONMENT = OrtEnvironment.getEnvironment();

    static OrtSession open(String model) throws Exception {
        try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
            options.setIntraOpNumThreads(1);
            return ENVIRONMENT.createSession(model, options); // session
        }
    }

    static OnnxTensor input(int tokens) throws Exception {
        return OnnxTensor.createTensor(ENVIRONMENT, new long[1][tokens]); // tensor
    }

    static AutoCloseable make(String fault, String model, OrtSession shared, NDManager root)
            throws Exception {
        if (fault.equals("session")) return open(model);
        if (fault.equals("tensor")) return input(2000);
        if (fault.equals("manager")) {
            NDManager scope = root.newSubManager();
            scope.ones(new Shape(64, 64)); // manager
            return scope;
        }
        try (OnnxTensor ids = input(20)) {
            return shared.run(Map.of("ids", ids)); // result
        }
    }

    public static void main(String[] arguments) throws Exception {
        OrtSession shared = open(arguments[0]);
        try (OnnxTensor ids = input(60000)) {
            shared.run(Map.of("ids", ids)).close(); // the arena now has room to spare
        }
        NDManager root = arguments[1].equals("manager") ? NDManager.newBaseManager("Rust") : null;
        while (true) {
            Thread.sleep(arguments[1].equals("session") ? 20 : 3);
            if (arguments[2].equals("cured")) {
                try (AutoCloseable used = make(arguments[1], arguments[0], shared, root)) {}
            } else {
                make(arguments[1], arguments[0], shared, root);
            }
        }
    }
}
